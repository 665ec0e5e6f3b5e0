"""The operations that turn values into codes, codes into values, and dtypes into dtypes."""
