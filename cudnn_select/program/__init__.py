"""What a candidate lowers to, and the one piece of code that launches it."""
