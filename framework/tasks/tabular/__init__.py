"""Tables in which one column is predicted from the others."""
