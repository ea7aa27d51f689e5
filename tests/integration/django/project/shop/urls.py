import contextlib
import os
import signal
import threading
import time

from django.db import IntegrityError, transaction
from django.http import Http404, HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

from participant_sdk import AbortReason, TransactionAborted, current_transaction
from participant_sdk.integrations.django import atomic, participant
from shop.models import Item

committed = []
entered, go_on = threading.Event(), threading.Event()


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
    if name == "marked":
        transaction.set_rollback(True)
    if name == "caught":
        with contextlib.suppress(IntegrityError):
            Item.objects.create(name=name)
    if name == "deadlock":
        raise TransactionAborted(AbortReason.DEADLOCK, "It lost.")
    if name == "orphan":
        Item.objects.filter(name=name).update(parent_id=999_999)
    facts = {"count": Item.objects.using("billing").count(), "pid": os.getpid()}
    facts |= {"form": request.POST.dict(), "files": [f.size for f in request.FILES.values()]}
    response = JsonResponse(facts, status=402 if name == "refused" else 201)
    response.set_cookie("last", name, samesite="Lax")
    return response


def slow(request, name):
    entered.set()
    go_on.wait(10)
    return add(request, name)


def linger(request, name):
    add_both(name)
    for _ in range(200):
        Item.objects.count()
        time.sleep(0.05)
    return HttpResponse()


def die_at_commit(request, name):
    for alias in ("default", "billing"):
        participant(alias).resource.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return add(request, name)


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
    path("slow/<name>", slow),
    path("die-at-commit/<name>", die_at_commit),
    path("linger/<name>", linger),
    path("async/<name>", add_async),
    path("stream/<name>", stream),
    path("ambient", ambient),
    path("alone", transaction.non_atomic_requests(lambda request: ambient(request))),
]
