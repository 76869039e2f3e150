"""Classification: giving a whole dialogue one label, with Classifier."""
