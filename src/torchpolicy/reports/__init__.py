"""`torchpolicy report`: from a folder of runs to a ranked table and learning curves."""
