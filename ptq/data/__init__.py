"""Reading what `--data` names, with one file for each kind. The only importer of datasets."""
