"""From an image file to the patches that a vision tower reads, with Pillow and NumPy alone."""
