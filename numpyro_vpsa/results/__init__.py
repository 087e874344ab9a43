"""Reading, predicting with and saving a fit."""
