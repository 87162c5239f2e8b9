"""The device plugin, which answers the kubelet under the stock scheduler or under HAMi's."""
