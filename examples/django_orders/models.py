from django.db import models


class Order(models.Model):
    reference = models.TextField()
    cents = models.IntegerField()

    class Meta:
        db_table = "orders"


class Invoice(models.Model):
    reference = models.TextField()
    cents = models.IntegerField()

    class Meta:
        db_table = "invoices"


class Router:
    def db_for_write(self, model, **hints):
        return "billing" if model is Invoice else "default"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, model_name=None, **hints):
        return db == ("billing" if model_name == "invoice" else "default")
