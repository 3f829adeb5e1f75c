"""Final answers: where a reply states one, and whether it is right."""
