"""Running the model without training it: scoring text, and writing it."""
