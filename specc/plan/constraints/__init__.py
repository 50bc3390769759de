"""What the annotations require of each value and node, checked against the rules."""
