"""A second finding, "Interpretability in the Wild", written with nothing but the public interface."""
