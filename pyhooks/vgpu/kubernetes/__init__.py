"""The kubelet device plugin: slices for pods, under HAMi's scheduler or the stock one."""
