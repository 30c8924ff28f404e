import sys

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton exists only for Linux.
