"""A model bound to its data, and draws of its parameters. All later packages read these."""
