"""Checkpoint -> Backbone. All that differs between models ends here."""
