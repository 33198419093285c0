"""One decoder for each image file format. `frames.file_decoder` selects among them."""
