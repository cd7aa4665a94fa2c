"""Model inputs built from packed histories."""
