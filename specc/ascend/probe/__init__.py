"""`specc doctor --probe`: proving on NPUs what specc only infers of them."""
