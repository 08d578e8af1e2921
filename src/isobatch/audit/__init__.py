"""Self-tests with which an operator checks that rows and tenants cannot reach each other."""
