"""What happens between the compiled loops of a run: logging, saving and evaluating."""
