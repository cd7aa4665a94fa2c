"""R-MeHPAN and C-MeHPAN."""
