from examples.web_tour import tour
from throwaway.site import GUNICORN

tour(GUNICORN, "examples.django_orders.wsgi:application")
