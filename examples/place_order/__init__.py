"""An order as a saga: four services, and a payment provider that loses replies."""
