"""Commands that delete or rename the contents of a workspace."""
