"""A trained model: opening one, and what is stored beside its weights."""
