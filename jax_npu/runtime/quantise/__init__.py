"""Has NNCF quantise a region, where the user asked for that."""
