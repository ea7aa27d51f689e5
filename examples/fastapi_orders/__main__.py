from examples.web_tour import tour
from throwaway.site import UVICORN

tour(UVICORN, "examples.fastapi_orders.app:app")
