"""One list of checks that any run must pass, over combinations that cover every pair of features."""
