"""One file for each optional method. The training loop knows them only as `Method` hooks."""
