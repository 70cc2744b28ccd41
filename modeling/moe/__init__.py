"""The mixture of experts: routing, the experts, their loading rules, the multi-token head."""
