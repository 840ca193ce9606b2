"""Edge expressions, their derivatives and their rewrites. Nothing here knows a tensor or a device."""
