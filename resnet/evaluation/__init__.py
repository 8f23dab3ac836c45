"""Using a trained model on images: metrics, predictions, heat maps and calibration."""
