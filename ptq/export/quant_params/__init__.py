"""The format that Brevitas writes and AMD's sharktank reads: its exporter and its importer."""
