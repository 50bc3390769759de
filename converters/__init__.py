"""Converting other tools' formats to and from a Spec. What a format cannot hold is reported, never dropped."""
