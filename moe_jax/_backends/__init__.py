"""The back ends, which implement the stages on one device, and the choice between them."""
