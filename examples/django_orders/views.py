"""Nothing here knows of txcoord. The settings make each POST atomic."""

import json

from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from examples.django_orders.models import Invoice, Order

CREDIT_LIMIT_CENTS = 100_000


@require_POST
def place_order(request):
    wanted = json.loads(request.body)
    order = Order.objects.create(reference=wanted["reference"], cents=wanted["cents"])
    Invoice.objects.create(reference=order.reference, cents=order.cents)
    if order.cents > CREDIT_LIMIT_CENTS:
        # An error status undoes both rows.
        return JsonResponse({"error": "over the credit limit"}, status=402)
    return JsonResponse({"id": order.id}, status=201)


def show_order(request, reference):
    order = get_object_or_404(Order, reference=reference)
    return JsonResponse({"id": order.id, "cents": order.cents})


def ping(request):
    return HttpResponse("pong")


urlpatterns = [
    path("orders", place_order),
    path("orders/<reference>", show_order),
    path("ping", ping),
]
