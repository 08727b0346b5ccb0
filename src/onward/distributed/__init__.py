"""Every collective that Onward makes."""
