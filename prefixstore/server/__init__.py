"""What runs beside an engine: the middleware, the keeper, the admin routes and launching."""
