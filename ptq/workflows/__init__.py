"""What each command does: from its options to the fields that `--json` prints."""
