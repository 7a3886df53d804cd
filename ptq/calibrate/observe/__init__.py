"""What calibration measures of each layer's input: statistics, histograms and Hessians."""
