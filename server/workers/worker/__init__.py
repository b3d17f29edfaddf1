"""A worker's side: it dials front ends, and relays their requests to its instances."""
