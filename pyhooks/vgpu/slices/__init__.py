"""From a request to a booked slice: parsing, placement and the registry."""
