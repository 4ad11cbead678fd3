"""What the model is: its sites, the roles of its arguments, its symmetries and its batched density."""
