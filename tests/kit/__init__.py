"""Models, a hub and a runner for the tests. Nothing here is evidence about a real model."""
