"""Forecasting: a recurrent network that weighs smoothed levels, trends and seasonal profiles, and corrects them."""
