"""The device plugin's mode for HAMi's scheduler."""
