import os

from django.db import transaction
from django.http import Http404, HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

from participant_sdk import current_transaction
from participant_sdk.integrations.django import atomic
from shop.models import Item

committed = []


def caller(request):
    return request.headers.get("x-user")


def name_the_worker(get_response):
    def middleware(request):
        response = get_response(request)
        response["worker"] = os.getpid()
        return response

    return middleware


def add_both(name):
    for alias in ("default", "billing"):
        with transaction.atomic(using=alias):
            Item.objects.using(alias).create(name=name)
    transaction.on_commit(lambda: committed.append(name))


def add(request, name):
    add_both(name)
    if name == "raises":
        raise ValueError("no")
    if name == "missing":
        raise Http404
    if name == "orphan":
        Item.objects.filter(name=name).update(parent_id=999_999)
    facts = {"count": Item.objects.using("billing").count(), "pid": os.getpid()}
    facts |= {"form": request.POST.dict(), "files": [f.size for f in request.FILES.values()]}
    response = JsonResponse(facts, status=402 if name == "refused" else 201)
    response.set_cookie("last", name, samesite="Lax")
    return response


async def add_async(request, name):
    await Item.objects.acreate(name=name)
    await Item.objects.using("billing").acreate(name=name)
    return HttpResponse(status=402 if name == "refused" else 201)


def stream(request, name):
    def chunks():
        yield "first,"
        add_both(name)
        yield "last"

    return StreamingHttpResponse(chunks())


def ambient(request):
    return JsonResponse({"inside": current_transaction() is not None})


urlpatterns = [
    path("add/<name>", add),
    path("by-hand/<name>", atomic(add)),
    path("async/<name>", add_async),
    path("stream/<name>", stream),
    path("ambient", ambient),
    path("alone", transaction.non_atomic_requests(lambda request: ambient(request))),
]
