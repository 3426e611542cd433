"""What a rank may know of its job. It needs only the standard library."""
