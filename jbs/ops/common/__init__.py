"""Code that several families of operations share."""
