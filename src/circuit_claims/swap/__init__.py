"""The post's experiment: groups of members, a supernode for each, and swaps between them."""
