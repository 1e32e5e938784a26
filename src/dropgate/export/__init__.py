"""`dropgate export`: a conversion as a folder for the hub."""
