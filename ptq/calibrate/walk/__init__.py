"""Going through a model block by block: replaying it, the journal, and the ranks."""
